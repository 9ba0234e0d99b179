description: Add up the refunds in euros, with the stages that route-events uses for the same conversion.
tags: [example]
stages:
  - id: events
    component: read_file
    config: {path: data/events.jsonl}

  - id: each-refund
    component: foreach
    config:
      items: "{{ stages.events.output[?type == 'refund'] }}"
      loop_stages: [euros]

  - id: euros
    component: include
    config:
      path: shared/money.yaml
      input: {amount: "{{ record.value.amount }}", currency: "{{ record.value.currency }}"}

result:
  euros: "{{ sum(stages.each-refund.output) }}"
