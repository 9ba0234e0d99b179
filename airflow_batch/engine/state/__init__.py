"""What runs keep in the work store.

    format.json
    watermarks/PIPELINE.json, PIPELINE/SCOPE.json
    memory/PIPELINE/STAGE/SCOPE/                what a loop remembers: head.json and layers/ (see `recovery.ledger`)
    takeovers/PIPELINE/STAGE/WATERMARK/         the same, while failed records hold a watermark back, or behind a source
    acknowledgements/PIPELINE/STAGE/RESOURCE/   a source's last batch, and its own state/ (see `batches`)
    previous/PIPELINE.json                      the last run that succeeded, for `run.previous`
    index/                                      a cache of all runs' summaries and keys (see `search.index`)
    rates/NAME/, reached/                       the leases of a shared rate; the services that have ever answered
    events/PIPELINE/                            the asset events that runs have taken (see `operators.events`)
    claims/, locks/                             which run uses a run id, a watermark or a memory
    sources/, names/                            each pipeline's last good file, for while it has a mistake
    outputs/PIPELINE/RUN/                       run.output_dir, which is the user's and never cleaned
    runs/PIPELINE/RUN/pin.json, end.json        its manifest, and how it ended
    runs/PIPELINE/RUN/NONCE/                    all its work; starting afresh takes a new nonce
        input-DIGEST.json, file-DIGEST.json, result/
        given-inputs.json, announced.json       what its trigger gave it, and the assets that it has updated
        stages/STAGE/attempts/N/                started.json, then outcome.json and the lists that it wrote
        stages/STAGE/state/                     what a component must know of its earlier attempts
        stages/STAGE/budgets/, rates/           the leases of its budgets and rate limits
        stages/STAGE/plans/N/plan.json          how a loop's or a reader's records are cut into ranges
            keys-N.parquet, marks               each item's digests, and what earlier work has settled of it
            ranges/NUMBER/TRY/commits/, data/   a range's checkpoints
            nested/                             the finished records of nested loops
            progress/, tallies/                 how far each range is, and how many of its records have failed

Records and commits are written once, under a name that no other try uses. So a zombie cannot spoil a retry.

A SCOPE is a digest of its value. A store of an earlier release is brought to this layout by `airflow_batch.migration`.
"""
