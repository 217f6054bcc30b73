from callboard import Price

PRICED = {"price": Price(0, 1_000_000)}
