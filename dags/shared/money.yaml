# Stages that route-events and refund-report share. Without `.pipeline` in its name, this file is no DAG of its own.
description: Converts an amount into euros.
input:
  required: [amount, currency]
  properties:
    amount: {type: number}
    currency: {enum: [EUR, NOK, USD]}
    rates: {default: {EUR: 1, NOK: 0.085, USD: 0.92}}
stages:
  - id: convert
    component: json_transform
    config:
      expression: round(amount * get(rates, currency), 2)
