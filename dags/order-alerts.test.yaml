tests:
  - name: a refused order is told of once
    mocks:
      ship: [{when: context.item.order == '0002', error: no such address}, {}]
      tell-the-team: {}
    expect:
      that:
        - length(calls.tell-the-team) == 1
        - "starts_with(calls.tell-the-team[0].body.text, 'Orders that were not shipped: 1. See ')"
  - name: nobody is told if all is well
    mocks:
      ship: {}
      tell-the-team: {}
    expect:
      that: [length(calls.tell-the-team) == 0]
