description: >-
  Load the CSV files that have arrived in a folder or a bucket, and archive them. A malformed file goes to quarantine. Needs a
  database connection named shop.
tags: [example, needs-connections]
schedule: "@hourly"
input:
  properties:
    folder: {type: string, default: /srv/deliveries, description: "A folder, or a URL such as s3://aws@bucket/deliveries."}
stages:
  - id: files
    component: list_files
    config: {path: &inbox "{{ input.folder }}/inbox/*.csv", missing_ok: true}
  - id: each-file
    component: foreach
    config: {items: "{{ stages.files.output }}", loop_stages: [check, good, quarantine], break_on_error: false, fail_if_all_fail: false}
  - id: check
    component: read_file
    config: {path: "{{ context.item.path }}", columns: &columns {id: string, quantity: integer}}
  - id: good
    component: json_transform
    config: {data: "{{ context.item.path }}"}
  - id: quarantine
    component: move_file
    accept: only_failures
    when: contains(['FileError', 'MalformedSourceError'], record.errors[0].type)
    config: {from: "{{ context.item.path }}", to: "{{ input.folder }}/quarantine/{{ run.id }}/"}
  - id: rows
    component: read_file
    depends_on: [each-file]
    config: {path: *inbox, missing_ok: true, columns: *columns, path_as: file}
  - id: load
    component: write_table
    config: {data: "{{ stages.rows.output }}", conn_id: shop, table: deliveries, key: [id]}
  - id: each-loaded
    component: foreach
    depends_on: [load]
    config: {items: "{{ unique([stages.each-file.output, stages.rows.output[*].file][]) }}", loop_stages: [archive]}
  - id: archive
    component: move_file
    config: {from: "{{ context.item }}", to: "{{ input.folder }}/archive/{{ run.id }}/"}
result: {rows: "{{ stages.load.output.count }}", rejected: "{{ stages.each-file.failures[*].item.name }}"}
