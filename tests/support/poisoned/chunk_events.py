"""Tells what befalls an engine's chunks between their slices, so that a test can show it."""


def watch(engine, note):
    """Before a step, `note` gets a word for each of these:

    slice: parked rows go on.
    regrouped: they do so in another epoch than the one that parked them.
    left: their sequence has been released, whether cancelled or preempted.
    returned: such a sequence has been admitted again, so it was preempted.
    """
    run, left, parked_in = engine.run, set(), {}

    def note_and_run(step, channels, *rest):
        batch = step.batch
        if batch is not engine._applied:
            for id in batch.released:
                if engine._sequences[id].parked:
                    note("left")
                    left.add((batch.session, id))
            for key in left & {(batch.session, one.id) for one in batch.admitted}:
                note("returned")
                left.remove(key)
        sliced = batch.sequence_ids[len(batch.sequence_ids) - batch.slice.sequences :]
        if sliced and not step.puts_off_slices:
            if batch.slice.first_layer:
                note("slice" if parked_in[sliced[0]] == channels.epoch else "regrouped")
            parked_in.update(dict.fromkeys(sliced, channels.epoch))
        return run(step, channels, *rest)

    engine.run = note_and_run
