description: >-
  Add a company's profile to each lead, and pay only for the leads that are new or have changed. Needs an HTTP connection named
  profiles.
tags: [example, needs-connections]
input:
  properties:
    source: {type: string, default: data/leads.csv}
stages:
  - id: leads
    component: read_file
    config: {path: "{{ input.source }}"}
  - id: each-lead
    component: foreach
    config:
      items: "{{ stages.leads.output }}"
      key: email
      remember: {results: true, for: 90d}
      loop_stages: [look-up, combine]
      parallel: true
  - id: look-up
    component: http_request
    rate_limit: 50/s
    config: {conn_id: profiles, url: "/companies/{{ context.item.domain }}"}
  - id: combine
    component: json_transform
    config: {data: "{{ merge(context.item, {company: stages.look-up.output.body}) }}"}
  - id: save
    component: write_file
    config: {data: "{{ stages.each-lead.output }}", path: "{{ run.output_dir }}/leads.jsonl"}
