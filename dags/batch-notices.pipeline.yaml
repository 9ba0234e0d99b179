description: Send a notice for each order in the batches that order-batches announces, and never two.
tags: [example]
schedule: {assets: [order-batch]}
stages:
  - id: orders
    component: read_file
    config: {path: "{{ run.events[*].extra.path }}"}
  - id: each-order
    component: foreach
    config:
      items: "{{ unique_by(stages.orders.output, &order) }}"
      key: order
      remember: {skip: seen}
      loop_stages: [notify]
  - id: notify
    component: python
    config: {callable: "example_handlers:Outbox", init: {path: "{{ run.output_dir }}/notices.txt"}}
result: "{{ stages.each-order.stats }}"
