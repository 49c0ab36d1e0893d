"""The conversions: argument checks, result types, derivatives, batching and sharding."""
