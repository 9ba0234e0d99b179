tests:
  - name: each lead gets its company
    mocks:
      look-up: {output: {body: {name: "{{ upper(context.item.domain) }}"}}}
    expect:
      result: {path: output_dir/leads.jsonl, count: 2}
      that: ["stages.each-lead.output[*].company.name == ['EXAMPLE.COM', 'EXAMPLE.ORG']"]
