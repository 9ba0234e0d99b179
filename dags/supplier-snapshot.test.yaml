tests:
  - name: a product that the catalog refuses fails alone
    mocks:
      put: [{when: "context.item.sku == 'A-101'", error: no such category}, {}]
    expect:
      that:
        - calls.put[*].url == ['/products/A-100', '/products/A-101', '/products/B-200']
        - "[result.succeeded, result.failed] == [2, 1]"
