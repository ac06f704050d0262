"""Move bytes between ranks. Transports are blocking; lanes make them run beside the computation."""
