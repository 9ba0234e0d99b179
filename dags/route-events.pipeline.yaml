description: >-
  Route each event by its type: orders to a database, refunds to an API and sign-ups to a file each. An event of any other
  type fails alone. Needs an HTTP connection named payments.
tags: [example, needs-connections]
input:
  properties:
    source: {type: string, default: data/events.jsonl}

stages:
  - id: events
    component: read_file
    config: {path: "{{ input.source }}"}

  - id: table
    component: sql
    config:
      sqlite: &shop "{{ run.output_dir }}/shop.db"
      query: CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, euros REAL)

  - id: each-event
    component: foreach
    depends_on: [table]
    config:
      items: "{{ stages.events.output }}"
      loop_stages: [known-type, euros, store-order, send-refund, save-signup]
      max_failed_percent: 25

  # Without this stage, an event that meets none of the conditions below would succeed with nothing done.
  - id: known-type
    component: schema_validate
    config:
      schema: {required: [type], properties: {type: {enum: [order, refund, signup]}}}

  - id: euros
    component: include
    when: record.value.type != 'signup'
    into: euros
    config:
      path: shared/money.yaml
      input: {amount: "{{ record.value.amount }}", currency: "{{ record.value.currency }}"}

  - id: store-order
    component: sql
    when: record.value.type == 'order'
    config:
      sqlite: *shop
      query: INSERT OR REPLACE INTO orders VALUES (:id, :euros)
      params: {id: "{{ record.value.id }}", euros: "{{ record.value.euros }}"}

  # `into` keeps the event, so that the next condition does not test the API's response.
  - id: send-refund
    component: http_request
    when: record.value.type == 'refund'
    into: response
    config:
      conn_id: payments
      url: /{{ not_null(var.region, 'eu') }}/refunds
      headers: {Idempotency-Key: "{{ record.key }}"}
      body: {event: "{{ record.value.id }}", euros: "{{ record.value.euros }}"}

  - id: save-signup
    component: write_file
    when: record.value.type == 'signup'
    into: file
    config:
      data: "{{ record.value }}"
      path: "{{ run.output_dir }}/signups/{{ record.value.id }}.json"

result:
  routed: "{{ stages.each-event.stats.succeeded }}"
  rejected: "{{ stages.each-event.failures[*].item.id }}"
