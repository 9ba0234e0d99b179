tests:
  - name: a malformed file gives no row, and a good one is loaded
    input: {folder: data/deliveries}
    mocks: {load: {output: {count: 2}}}
    expect:
      result: {rows: 2, rejected: [south.csv]}
      that:
        - calls.load[0].data[*].id == ['N-1', 'N-2']
