tests:
  - name: it reads from an hour before the watermark, and then moves it
    watermark: 2026-03-01T12:00:00Z
    mocks:
      recent: {output: [{id: 1, updated_at: "2026-03-01T11:45:00Z"}, {id: 2, updated_at: "2026-03-01T13:00:00Z"}]}
      put: {}
    expect:
      that:
        - calls.recent[0].params.since == '2026-03-01T11:00:00Z'
        - calls.put[*].url == ['/accounts/1', '/accounts/2']
        - watermark == '2026-03-01T13:00:00Z'
