"""`sidstream run`: the leader, the only process that modifies an index.

Every change is written in this order. docs/reliability.md says what follows a crash after each step.

1. Build a transaction in memory                 stream/, requests.py, index_state.py, transaction.py
2. Commit lookups and a log entry to Redis       commit.py
3. Publish the entry's events to Kafka           publisher.py
4. Store the entry's rows, then a manifest       archiver.py
5. Trim the entry from the log                   archiver.py

outbox.py holds each entry from step 2 to step 5. loop.py runs the steps, on these threads:

    main         steps 1 and 2
    background   two that, in a backlog, decode the next batch and run step 2 for the previous one
    publish      step 3
    storage      steps 4 and 5
    files        runs a request's slow jobs, such as reading storage
    lease        renews the lease
    input        polls the input topic and the SID topic, and measures snapshots of the tree
"""
