tests:
  - name: a malformed file goes to quarantine, and a good one to the archive
    input: {folder: data/deliveries}
    mocks: {load: {output: {count: 2}}}
    expect:
      result: {rows: 2, rejected: [south.csv]}
      that:
        - calls.load[0].data[*].id == ['N-1', 'N-2']
        - contains(stages.each-loaded.output[0].path, '/archive/')
      files: {data/deliveries/inbox/north.csv: null, data/deliveries/inbox/south.csv: null}
