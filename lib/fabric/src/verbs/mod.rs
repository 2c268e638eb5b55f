//! InfiniBand, RoCE and iWARP through libibverbs.
