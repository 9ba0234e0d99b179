description: Keep the latest row of each order, add its country, and write a file for each month. The files may be of any size.
tags: [example]
input:
  properties:
    orders: {type: string, default: data/orders.csv}
    countries: {type: string, default: data/countries.csv}
stages:
  - id: orders
    component: read_file
    config: {path: "{{ input.orders }}", columns: {placed_at: date, quantity: integer, price: number}}
  - id: countries
    component: read_file
    config: {path: "{{ input.countries }}"}
  - id: latest
    component: distinct
    config: {items: "{{ stages.orders.output }}", key: order, keep: {max: placed_at}}
  - id: joined
    component: join
    config: {left: "{{ stages.latest.output }}", right: "{{ stages.countries.output }}", left_on: country, right_on: code, as: destination}
  - id: save
    component: write_file
    config: {data: "{{ stages.joined.output }}", path: "{{ run.output_dir }}/{{ format_date(item.placed_at, '%Y-%m') }}.jsonl"}
