description: >-
  Replay a log of events to an API: customers side by side, and each customer's events in order. A failure stops that customer
  alone. Needs an HTTP connection named billing.
tags: [example, needs-connections]
input:
  properties:
    source: {type: string, default: data/account-events.jsonl}
stages:
  - id: events
    component: read_file
    config: {path: "{{ input.source }}"}
  - id: each-event
    component: foreach
    config:
      items: "{{ stages.events.output }}"
      key: id
      ordered_by: customer
      remember: true
      loop_stages: [send]
      parallel: true
      max_failed_records: -1
  - id: send
    component: http_request
    config: {conn_id: billing, url: /events, headers: {Idempotency-Key: "{{ record.key }}"}, body: "{{ context.item }}"}
result: "{{ stages.each-event.failures[*].[item.id, type] }}"
