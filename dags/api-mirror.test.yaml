tests:
  - name: a ticket that is on two pages is mirrored once, with its comments
    mocks:
      tickets:
        output:
          - {id: 1, updated_at: "2026-03-01T10:00:00Z"}
          - {id: 2, updated_at: "2026-03-01T11:00:00Z"}
          - {id: 1, updated_at: "2026-03-01T12:00:00Z"}
      comments: {output: [{id: "{{ context.item.id * 10 }}"}]}
      save-tickets: {output: {count: 2}}
      save-comments: {output: {count: 2}}
    expect:
      that:
        - calls.save-tickets[0].data[*].id == [2, 1]
        - calls.save-comments[0].data[*].id == [20, 10]
        - watermark == '2026-03-01T12:00:00Z'
