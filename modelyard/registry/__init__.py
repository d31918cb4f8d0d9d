"""The system of record: submissions, statuses, holds, leases, aliases and votes, in one SQL database."""
