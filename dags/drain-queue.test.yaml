tests:
  - name: each message becomes a row with its id
    mocks:
      clicks: {output: [{id: 1-0, body: {page: /pricing, visitor: 7}, attributes: {deliveries: 1}}]}
      load: {output: {count: 1}}
    expect:
      result: 1
      that:
        - calls.load[0].data[*].[message, page] == [['1-0', '/pricing']]
