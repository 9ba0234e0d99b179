tests:
  - name: a refused event blocks its own customer alone
    mocks:
      send: [{when: context.item.id == 3, error: no such plan}, {}]
    expect:
      result: [[3, MockError], [5, BlockedError]]
      that: ["sort(calls.send[*].body.id) == [1, 2, 3, 4]"]
