description: >-
  Send each refund in an SQS queue to the billing API. One that keeps failing reaches the queue's dead-letter queue. Needs an AWS
  connection named aws, and an HTTP connection named billing.
tags: [example, needs-connections]
schedule: "*/5 * * * *"
stages:
  - id: refunds
    component: read_queue
    config: {queue: "sqs://refunds", conn_id: aws, hold: 30m, max_failed_records: -1}
  - id: each-refund
    component: foreach
    config: {items: "{{ stages.refunds.output }}", loop_stages: [send], parallel: true, break_on_error: false, fail_if_all_fail: false}
  - id: send
    component: http_request
    config:
      conn_id: billing
      method: POST
      url: /refunds
      headers: {Idempotency-Key: "{{ context.item.id }}"}
      body: "{{ context.item.body }}"
result: {sent: "{{ stages.each-refund.stats.succeeded }}", failed: "{{ stages.each-refund.stats.failed }}"}
