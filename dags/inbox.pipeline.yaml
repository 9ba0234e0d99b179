description: >-
  Load the CSV files that have arrived in a folder or a bucket, and archive them. A malformed file goes to quarantine. Needs a
  database connection named shop.
tags: [example, needs-connections]
schedule: "@hourly"
input:
  properties:
    folder: {type: string, default: /srv/deliveries, description: "A folder, or a URL such as s3://aws@bucket/deliveries."}
stages:
  - id: rows
    component: read_file
    config:
      path: "{{ input.folder }}/inbox/*.csv"
      archive: "{{ input.folder }}/archive/{{ run.id }}"
      quarantine: "{{ input.folder }}/quarantine/{{ run.id }}"
      columns: {id: string, quantity: integer}
      path_as: file
  - {id: load, component: write_table, config: {data: "{{ stages.rows.output }}", conn_id: shop, table: deliveries, key: [id]}}
result: {rows: "{{ stages.load.output.count }}", rejected: "{{ stages.rows.failures[*].item }}"}
