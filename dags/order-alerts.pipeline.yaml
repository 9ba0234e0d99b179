description: >-
  Send each order to a carrier, and tell a chat channel if any was refused. Needs HTTP connections named carrier and chat.
tags: [example, needs-connections]
stages:
  - id: orders
    component: read_file
    config: {path: data/orders.csv, columns: {order: string}}
  - id: each-order
    component: foreach
    config:
      items: "{{ stages.orders.output }}"
      key: order
      max_failed_records: 10
      loop_stages: [ship]
  - id: ship
    component: http_request
    config:
      conn_id: carrier
      method: PUT
      url: /shipments/{{ context.item.order }}
      body: "{{ context.item }}"
  - id: tell-the-team
    component: http_request
    retry: {attempts: 3}
    config:
      conn_id: chat
      method: POST
      body:
        text: "Orders that were not shipped: {{ run.failed.count }}. See {{ run.failed.url || run.id }}"
on_failed_records: [tell-the-team]
result: "{{ stages.each-order.stats }}"
