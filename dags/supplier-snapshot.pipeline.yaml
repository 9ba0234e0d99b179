description: >-
  Each day, send the added and changed products of a supplier's full list to an API, and delete those that have vanished.
  Needs an HTTP connection named catalog.
tags: [example, needs-connections]
schedule: 0 5 * * *
input:
  properties:
    source: {type: string, default: data/supplier-snapshot.csv}
stages:
  - id: snapshot
    component: read_file
    config: {path: "{{ input.source }}", columns: {sku: string, price: number}}
  - id: each-product
    component: foreach
    config:
      items: "{{ stages.snapshot.output }}"
      key: sku
      remember: {removals: true}
      loop_stages: [put, delete]
      parallel: true
      max_failed_records: 100
  - id: put
    component: http_request
    when: record.change != 'removed'
    config: {conn_id: catalog, method: PUT, url: "/products/{{ context.item.sku }}", body: "{{ context.item }}"}
  - id: delete
    component: http_request
    when: record.change == 'removed'
    config: {conn_id: catalog, method: DELETE, url: "/products/{{ context.item.sku }}", ok_statuses: [404]}
result: "{{ stages.each-product.stats }}"
