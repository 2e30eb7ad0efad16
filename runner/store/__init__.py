"""Request keys and the diskcache behind them."""
