"""How a team of threads runs a program: the one native call of a step.

Every thread walks the whole program. An instruction's jobs are dealt out in equal runs, so that each
thread reads memory in one stream; a thread that runs out takes jobs from the others' runs. Threads wait
for *jobs* to finish, never for each other, so one that is asleep or slow to arrive holds up nothing.
"""

from ..abi import COUNTER_STRIDE, Instruction, Ints, Team
from .language import atomic_add, atomic_read, call, compare_and_swap, inline, read
from .simd import pause

SPINS = 2000  # some tens of microseconds; after that, the wait is for a thread that needs this core
IDLE_TURNS = SPINS + 2000  # about a millisecond; after that, no next step is coming soon


def lead(team: Team) -> None:
    """Run one step, with whichever threads join in."""
    team.done[0] = 0
    for thread in range(team.threads):
        team.next_job[thread * COUNTER_STRIDE] = 0
    atomic_add(team.step, 1)
    wait_until(team, team.done, walk(team, 0))
    atomic_add(team.step, 1)
    turn = 0
    while atomic_read(team.helpers):  # the caller is about to change the batch under them
        turn = idle(team, turn)


def follow(team: Team, me: int) -> None:
    """Help with each step as it opens. Returns, to sleep in Python, when none has come for a while."""
    joined = turn = 0
    while turn < IDLE_TURNS:
        step = atomic_read(team.step)
        if step % 2 == 0 or step == joined:
            turn = idle(team, turn)
            continue
        atomic_add(team.helpers, 1)
        if atomic_read(team.step) == step:  # it may have closed before the leader could see us
            walk(team, me)
        atomic_add(team.helpers, -1)
        joined, turn = step, 0


@inline
def walk(team: Team, me: int) -> int:
    """Do jobs until none is left to claim. They are numbered through the step; returns their count."""
    scratch = team.scratch + me * team.scratch_stride
    first_job = 0
    for index in range(team.length):
        instruction = read(Instruction, team.program, index)
        rows, parts, rows_per_job = instruction.rows[0], instruction.parts[0], instruction.rows_per_job
        jobs = (rows + rows_per_job - 1) // rows_per_job * parts
        if instruction.waits:
            wait_until(team, team.done, first_job)
        finished = 0
        for neighbour in range(team.threads):
            owner = (me + neighbour) % team.threads
            start = first_job + (jobs * owner + team.threads - 1) // team.threads
            stop = first_job + (jobs * (owner + 1) + team.threads - 1) // team.threads
            while start < stop:
                job = claim(team.next_job + owner * COUNTER_STRIDE, start, stop)
                if job < 0:
                    break
                chunk, part = divmod(job - first_job, parts)
                first = chunk * rows_per_job
                call(
                    instruction.kernel,
                    instruction.arguments,
                    first,
                    min(first + rows_per_job, rows),
                    part,
                    scratch,
                )
                finished += 1
        if finished:
            atomic_add(team.done, finished)
        first_job += jobs
    return first_job


@inline
def claim(next_job: Ints, start: int, stop: int) -> int:
    """Take the next of the jobs `start` to `stop`, or -1 if they are all taken."""
    while True:
        seen = atomic_read(next_job)
        job = max(seen, start)
        if job >= stop:
            return -1
        if compare_and_swap(next_job, seen, job + 1):
            return job


@inline
def wait_until(team: Team, counter: Ints, value: int) -> None:
    turn = 0
    while atomic_read(counter) < value:
        turn = idle(team, turn)


@inline
def idle(team: Team, turn: int) -> int:
    if turn < SPINS:
        pause()
    else:
        call(team.give_way)
    return turn + 1
