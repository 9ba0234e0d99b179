description: >-
  Copy the messages of a Redis stream into a table, one run after another. Needs a Redis connection named events, and a database
  connection named shop.
tags: [example, needs-connections]
schedule: "@continuous"
stages:
  - id: clicks
    component: read_queue
    config: {queue: "redis://clicks", conn_id: events, max_messages: 50000, wait: 1m}
  - id: load
    component: write_table
    config:
      data: "{{ stages.clicks.output[*].{message: id, page: body.page, visitor: body.visitor} }}"
      conn_id: shop
      table: clicks
      key: [message]
result: "{{ stages.load.output.count }}"
