description: Write a payment file. If its total is large, a person must approve it first, in Required Actions.
tags: [example]
input:
  properties:
    limit: {type: number, default: 500, description: A larger total needs an approval.}
stages:
  - id: orders
    component: read_file
    config: {path: data/orders.csv, columns: {quantity: integer, price: number}}
  - id: total
    component: json_transform
    config: {data: "{{ stages.orders.output }}", expression: "sum(map(&(quantity * price), @))"}
  - id: review
    component: approval
    when: stages.total.output > input.limit
    timeout: 2d
    config:
      subject: Pay {{ stages.total.output }} euros?
      body: "**{{ length(stages.orders.output) }} orders** add up to more than the limit of {{ input.limit }} euros."
  - id: pay
    component: write_file
    depends_on: [review]
    config: {data: "{{ stages.orders.output }}", path: "{{ run.output_dir }}/payments.csv"}
result:
  total: "{{ stages.total.output }}"
  approval: "{{ stages.review.output }}"
  file: "{{ stages.pay.output.path }}"
