tests:
  - name: a refund that is refused fails alone
    mocks:
      refunds:
        output:
          - {id: m1, body: {order: A}, attributes: {deliveries: 1}}
          - {id: m2, body: {order: B}, attributes: {deliveries: 1}}
      send:
        - {when: "config.body.order == 'B'", error: There is no such order.}
        - {output: {}}
    expect:
      result: {sent: 1, failed: 1}
