"""What a run keeps in the work store.

    format.json
    watermarks/PIPELINE.json
    outputs/PIPELINE/RUN/                       run.output_dir, which is the user's and never cleaned
    runs/PIPELINE/RUN/pin.json, end.json        its manifest, and how it ended
    runs/PIPELINE/RUN/NONCE/                    all its work; starting afresh takes a new nonce
        input-DIGEST.json, file-DIGEST.json, result/
        stages/STAGE/attempts/N/                started.json, then outcome.json and the lists that it wrote
        stages/STAGE/plans/N/plan.json          how a loop's or a reader's records are cut into ranges
            ranges/NUMBER/TRY/commits/, data/   a range's checkpoints
            progress/, tallies/                 how far each range is, and how many of its records have failed

Records and commits are written once, under a name that no other try uses. So a zombie cannot spoil a retry.
"""
