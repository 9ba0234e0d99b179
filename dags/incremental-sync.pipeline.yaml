description: >-
  Send each new or changed account from PostgreSQL to an API, even one that commits late or shares its timestamp. Needs the
  connections shop (PostgreSQL) and crm (HTTP).
tags: [example, needs-connections]
schedule: {every: 15m}
watermark: {initial: "1970-01-01T00:00:00Z", next: "{{ max(stages.recent.output[*].updated_at) }}"}
stages:
  - id: recent
    component: sql
    config:
      conn_id: shop
      query: SELECT * FROM accounts WHERE updated_at >= CAST(:since AS timestamptz)
      params: {since: "{{ date_add(run.watermark, '-1h') }}"}
  - id: each-account
    component: foreach
    config: {items: "{{ stages.recent.output }}", key: id, remember: true, loop_stages: [put], parallel: true, max_failed_records: 100}
  - id: put
    component: http_request
    config: {conn_id: crm, method: PUT, url: "/accounts/{{ context.item.id }}", body: "{{ context.item }}"}
result: "{{ stages.each-account.stats }}"
