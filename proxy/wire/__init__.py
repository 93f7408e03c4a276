"""PostgreSQL's wire protocol: messages, sockets and SCRAM."""
