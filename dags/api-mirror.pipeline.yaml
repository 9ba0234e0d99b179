description: >-
  Mirror a help desk's tickets and their comments into PostgreSQL tables, fetching only what has changed. Needs the connections
  helpdesk (HTTP) and warehouse (PostgreSQL).
tags: [example, needs-connections]
schedule: "@hourly"
watermark: {initial: "1970-01-01T00:00:00Z", next: "{{ max(stages.tickets.output[*].updated_at) }}"}
stages:
  - id: tickets
    component: http_request
    config:
      conn_id: helpdesk
      url: /tickets
      params: {updated_since: "{{ date_add(run.watermark, '-1h') }}"}
      paginate: {items: body.data, next: body.next}
  - id: latest
    component: distinct
    config: {items: "{{ stages.tickets.output }}", key: id, keep: last}
  - id: each-ticket
    component: foreach
    config: {items: "{{ stages.latest.output }}", key: id, remember: true, loop_stages: [comments], parallel: true}
  - id: comments
    component: http_request
    config: {conn_id: helpdesk, url: "/tickets/{{ context.item.id }}/comments", paginate: {items: body.data, next: body.next}}
  - id: save-tickets
    component: write_table
    config: {data: "{{ stages.latest.output }}", conn_id: warehouse, table: tickets, key: [id]}
  - id: save-comments
    component: write_table
    config: {data: "{{ stages.each-ticket.output[] }}", conn_id: warehouse, table: comments, key: [id]}
result: {tickets: "{{ stages.save-tickets.output.count }}", comments: "{{ stages.save-comments.output.count }}"}
