description: Keep each delivery of orders as a batch of its own, and announce it. batch-notices processes the batches.
tags: [example]
input:
  properties:
    source: {type: string, default: data/orders.csv}
stages:
  - id: orders
    component: read_file
    config: {path: "{{ input.source }}"}
  - id: save
    component: write_file
    config: {data: "{{ stages.orders.output }}", path: "{{ run.output_dir }}/orders.jsonl"}
publish:
  - asset: order-batch
    extra: {path: "{{ stages.save.output.path }}"}
