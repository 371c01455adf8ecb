"""What the protocol runs on: time, messages and a store, none of them real until a driver makes them so."""
