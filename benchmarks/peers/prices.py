"""Price arithmetic as a plain Python loop, both exact and in floats."""

from collections import defaultdict
from decimal import ROUND_HALF_UP, Decimal

from benchmarks.peers.formats import read, write
from benchmarks.peers.loops import Records

_RATE, _CENT = Decimal("0.19"), Decimal("0.01")


def run(name: str, source: str) -> int:
    return write(globals()[name](read(source)), "out/result.jsonl")


def invoices(orders: Records) -> Records:
    for order in orders:
        net = Decimal(repr(order["price"])) * order["quantity"]
        tax = (net * _RATE).quantize(_CENT, ROUND_HALF_UP)
        yield {"number": order["number"], "net": float(net), "tax": float(tax), "gross": float(net + tax)}


def invoices_in_floats(orders: Records) -> Records:
    for order in orders:
        net = order["price"] * order["quantity"]
        tax = round(net * 0.19, 2)
        yield {"number": order["number"], "net": net, "tax": tax, "gross": net + tax}


def revenue(orders: Records) -> Records:
    totals: dict[str, Decimal] = defaultdict(Decimal)
    for order in orders:
        totals[order["country"]] += Decimal(repr(order["price"])) * order["quantity"]
    return ({"country": country, "revenue": float(total)} for country, total in totals.items())


def revenue_in_floats(orders: Records) -> Records:
    totals: dict[str, float] = defaultdict(float)
    for order in orders:
        totals[order["country"]] += order["price"] * order["quantity"]
    return ({"country": country, "revenue": total} for country, total in totals.items())
