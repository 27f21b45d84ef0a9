"""Who a client is, and on what terms it is served: keys, priorities, limits and salts."""
