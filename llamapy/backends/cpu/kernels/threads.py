"""How a team of threads runs a program: the one native call of a step.

Every thread walks the whole program. An instruction's jobs are dealt out in equal runs, so that each
thread reads memory in one stream. Threads wait for *jobs* to finish, never for each other: when a wait
drags on, they take what is left of the others' runs. So one that is asleep or slow holds up nothing.
"""

from typing import NamedTuple

from ..abi import COUNTER_STRIDE, Instruction, Ints, Team
from .language import as_bytes, atomic_add, atomic_read, call, compare_and_swap, inline, prefetch_to_l2, read
from .simd import FETCH_DISTANCE, pause

# Waits are counted in turns of `idle`.
PATIENCE = 60  # a microsecond or two: taking over a run's last job costs more than waiting for it
SPINS = 2000  # after this many, the wait is for a thread that needs this core
IDLE_TURNS = SPINS + 2000  # about a millisecond; after that, no next step is coming soon

MAX_PREFETCH = 256 << 10  # bytes: what any L2 cache holds


class Place(NamedTuple):
    """A point in the program. Jobs are numbered through the whole step."""

    instruction: int
    job: int


def lead(team: Team) -> None:
    """Run one step, with whichever threads join in."""
    team.done[0] = 0
    for thread in range(team.threads):
        team.next_job[thread * COUNTER_STRIDE] = 0
    atomic_add(team.step, 1)
    walk(team, 0)
    atomic_add(team.step, 1)
    turn = 0
    while atomic_read(team.helpers):  # the caller is about to change the batch under them
        turn = idle(team, turn)


def follow(team: Team, me: int) -> None:
    """Help with each step as it opens. Returns, to sleep in Python, when none has come for a while."""
    joined = turn = 0
    while turn < IDLE_TURNS:
        step = atomic_read(team.step)
        if step < 0:  # dismissed. Beside a busy process, the idle turns could last for seconds
            return
        if step % 2 == 0 or step == joined:
            turn = idle(team, turn)
            continue
        atomic_add(team.helpers, 1)
        if atomic_read(team.step) == step:  # it may have closed before the leader could see us
            walk(team, me)
        atomic_add(team.helpers, -1)
        joined, turn = step, 0


@inline
def walk(team: Team, me: int) -> None:
    """Do this thread's part of every instruction, and return when all parts are done."""
    start, stop, first_job = team.program[0], team.program[1], 0
    barrier = Place(start, 0)  # all before this must be done before the present instruction starts
    settled = Place(start, 0)  # all before this is known to be done
    unreported = 0  # jobs that this thread has done, and not yet added to the team's count
    ahead = end = 0  # the addresses of what this thread will read first in the next matmul
    for index in range(start, stop):
        instruction = read(Instruction, team.instructions, index)
        jobs = job_count(instruction)
        if instruction.waits:
            barrier = Place(index, first_job)
        if jobs > 1:
            unreported = report(team, unreported)
            while ahead < end and atomic_read(team.done) < barrier.job:  # keep memory busy meanwhile
                ahead = fetch(ahead, 256)
            settle(team, me, settled, index, barrier.job)
            settled = barrier
            unreported = take_jobs(team, me, me, instruction, first_job)
            if me != 0:
                unreported = report(team, unreported)
            if instruction.next_tile_count:
                ahead = fetch(next_run(team, me, instruction), FETCH_DISTANCE)  # which the matmul leaves out
                end = min(next_run(team, me + 1, instruction), ahead + MAX_PREFETCH)
        elif jobs == 1 and me == 0:
            # Handing a job to another core costs more than one token's norm, so the leader keeps these.
            settle(team, me, settled, index, barrier.job - unreported)
            settled = barrier
            do_job(team, me, instruction, 0)
            unreported += 1
        first_job += jobs
    report(team, unreported)
    settle(team, me, settled, stop, first_job)


@inline
def settle(team: Team, me: int, since: Place, until: int, needed: int) -> None:
    """Wait for the team's count to reach `needed`. If that drags on, help with the instructions between."""
    turn = 0 if atomic_read(team.helpers) == team.threads - 1 else PATIENCE  # no patience with the absent
    while atomic_read(team.done) < needed:
        if turn == PATIENCE:
            help_others(team, me, since, until)
        turn = idle(team, turn)


@inline
def help_others(team: Team, me: int, since: Place, until: int) -> None:
    """Do what is left of the other threads' runs. A single job is in no run: it is the leader's."""
    first_job = since.job
    for index in range(since.instruction, until):
        instruction = read(Instruction, team.instructions, index)
        jobs = job_count(instruction)
        if jobs > 1:
            for neighbour in range(1, team.threads):
                report(team, take_jobs(team, me, (me + neighbour) % team.threads, instruction, first_job))
        first_job += jobs


@inline
def take_jobs(team: Team, me: int, owner: int, instruction: Instruction, first_job: int) -> int:
    """Do what is left of one thread's run, and tell how many jobs that was."""
    jobs, taken = job_count(instruction), 0
    start, stop = first_job + share(team, owner, jobs), first_job + share(team, owner + 1, jobs)
    while start < stop:
        job = claim(team.next_job + owner * COUNTER_STRIDE, start, stop)
        if job < 0:
            break
        do_job(team, me, instruction, job - first_job)
        taken += 1
    return taken


@inline
def claim(next_job: Ints, start: int, stop: int) -> int:
    """Take the next of the jobs `start` to `stop`, or -1 if they are all taken.

    The counter may jump to `start`, because whoever comes to a thread's runs exhausts them in order.
    """
    while True:
        seen = atomic_read(next_job)
        job = max(seen, start)
        if job >= stop:
            return -1
        if compare_and_swap(next_job, seen, job + 1):
            return job


@inline
def do_job(team: Team, me: int, instruction: Instruction, job: int) -> None:
    chunk, part = divmod(job, instruction.parts[0])
    first = chunk * instruction.rows_per_job
    last = min(first + instruction.rows_per_job, instruction.rows[0])
    scratch = team.scratch + me * team.scratch_stride
    call(instruction.kernel, instruction.arguments, first, last, part, scratch)


@inline
def job_count(instruction: Instruction) -> int:
    return -(-instruction.rows[0] // instruction.rows_per_job) * instruction.parts[0]


@inline
def share(team: Team, thread: int, count: int) -> int:
    """Where a thread's run starts."""
    return (count * thread + team.threads - 1) // team.threads


@inline
def report(team: Team, jobs: int) -> int:
    """Add to the team's count. Returns what is then left to report: nothing."""
    if jobs:
        atomic_add(team.done, jobs)
    return 0


@inline
def next_run(team: Team, thread: int, instruction: Instruction) -> int:
    """The address at which a thread's run of the next matmul starts."""
    tile = share(team, thread, instruction.next_tile_count)
    return instruction.next_tiles + tile * instruction.next_tile_bytes


@inline
def fetch(address: int, size: int) -> int:
    for line in range(0, size, 64):
        prefetch_to_l2(as_bytes(address + line))
    return address + size


@inline
def idle(team: Team, turn: int) -> int:
    if turn < SPINS:
        pause()
    else:
        call(team.give_way)
    return turn + 1
