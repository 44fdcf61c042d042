"""`aliquot job` and `ray job`: submit a command to a cluster, and follow it."""

from __future__ import annotations

import json
import shlex
import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from aliquot.cli._options import JsonObject, YamlFile, options, ray_log_options

if TYPE_CHECKING:
    from aliquot.job_submission import JobSubmissionClient

_POLL_SECONDS = 0.1


def _with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that find the head, and call the command with a client in their place."""

    @wraps(command)
    def connected(address: str | None, headers: dict[str, str] | None, verify: str, **flags: Any) -> None:
        from aliquot.job_submission import JobSubmissionClient

        check = {"true": True, "1": True, "false": False, "0": False}.get(verify.lower(), verify)
        try:
            command(JobSubmissionClient(address, headers=headers, verify=check), **flags)
        except BrokenPipeError:  # A ConnectionError too, but click ends quietly on it.
            raise
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise click.ClickException(str(error)) from error

    return options(
        click.option(
            "--address", help="http://HOST:8265, HOST:PORT or auto.  [default: RAY_ADDRESS, or auto]"
        ),
        click.option(
            "--headers", type=JsonObject('{"Key": "value"}'), envvar="RAY_JOB_HEADERS", help="For a proxy."
        ),
        click.option("--verify", default="true", metavar="BOOL|FILE", help="How to check an https address."),
        ray_log_options,
    )(connected)


@click.group()
def job() -> None:
    """Run commands on a cluster as jobs, which outlive your shell."""


@job.command(context_settings={"allow_interspersed_args": False})
@click.option("--submission-id", "--job-id", help="A name for the job.  [default: a random one]")
@click.option("--runtime-env", "env_file", type=YamlFile(), help="The job's runtime_env, in a YAML file.")
@click.option(
    "--runtime-env-json", "env_json", type=JsonObject('{"env_vars": {"A": "1"}}'), help="Or as JSON."
)
@click.option("--working-dir", metavar="PATH", help="Send this folder, and run the command in its copy.")
@click.option("--metadata-json", "metadata", type=JsonObject('{"team": "a"}'), help="Kept with the job.")
@click.option("--entrypoint-num-cpus", type=float, help="CPUs for the command itself.")
@click.option("--entrypoint-num-gpus", type=float, help="GPUs for the command itself.")
@click.option("--entrypoint-memory", type=int, metavar="BYTES", help="Memory for the command itself.")
@click.option("--entrypoint-resources", type=JsonObject('{"licence": 1}'), help="Custom resources for it.")
@click.option("--entrypoint-label-selector", type=JsonObject('{"zone": "a"}'), help="Labels of its node.")
@click.option("--no-wait", is_flag=True, help="Return at once, instead of printing the log to its end.")
@click.argument("entrypoint", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND [ARGS]...")
@_with_client
def submit(
    client: JobSubmissionClient,
    entrypoint: tuple[str, ...],
    env_file: dict[str, Any] | None,
    env_json: dict[str, Any] | None,
    working_dir: str | None,
    no_wait: bool,
    **settings: Any,
) -> None:
    """Start a job and print its log. The exit status is 1 if the job fails.

    Ctrl-C only stops the printing. The job goes on.
    """
    if env_file is not None and env_json is not None:
        raise click.UsageError("Give only one of --runtime-env and --runtime-env-json.")
    runtime_env = {**(env_file or env_json or {}), **({"working_dir": working_dir} if working_dir else {})}
    id = client.submit_job(entrypoint=shlex.join(entrypoint), runtime_env=runtime_env, **settings)
    command, quoted = click.get_current_context().command_path.removesuffix(" submit"), shlex.quote(id)
    click.echo(f"Job '{id}' submitted successfully")  # Scripts take the id from Ray's wording.
    click.echo(f"  Read its log:  {command} logs {quoted}\n  Stop it:       {command} stop {quoted}")
    if not no_wait:
        _print_log(client, id, follow=True)
        sys.exit(_report(client, id) == "FAILED")


@job.command()
@click.argument("job_id")
@_with_client
def status(client: JobSubmissionClient, job_id: str) -> None:
    """Say whether a job waits, runs or has ended."""
    _report(client, job_id)


@job.command()
@click.argument("job_id")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends.")
@_with_client
def logs(client: JobSubmissionClient, job_id: str, follow: bool) -> None:
    """Print what a job has written."""
    _print_log(client, job_id, follow)
    if follow:
        _report(client, job_id)


@job.command()
@click.argument("job_id")
@click.option("--no-wait", is_flag=True, help="Return without waiting for the job to end.")
@_with_client
def stop(client: JobSubmissionClient, job_id: str, no_wait: bool) -> None:
    """Stop a job, and free all that it holds."""
    client.stop_job(job_id)
    while not (no_wait or client.get_job_status(job_id).is_terminal()):
        time.sleep(_POLL_SECONDS)
    _report(client, job_id)


@job.command()
@click.argument("job_id")
@_with_client
def delete(client: JobSubmissionClient, job_id: str) -> None:
    """Forget a job that has ended, and delete its log."""
    client.delete_job(job_id)
    click.echo(f"Job '{job_id}' deleted successfully")


@job.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print every field, as JSON.")
@_with_client
def list_jobs(client: JobSubmissionClient, as_json: bool) -> None:
    """List the submitted jobs, and the programs that joined by themselves."""
    from aliquot.cli._tables import table

    rows = [each.model_dump() for each in client.list_jobs()]
    click.echo(json.dumps(rows, indent=2) if as_json else table("jobs", rows))


def _print_log(client: JobSubmissionClient, id: str, follow: bool) -> None:
    for text in client._read_log(id, follow):
        click.echo(text.encode(), nl=False)  # As bytes, so that neither colours nor the locale change it.


def _report(client: JobSubmissionClient, id: str) -> str:
    """Print the job's status in Ray's words, which scripts search for, and return it."""
    found = client.get_job_info(id)
    ending = {"SUCCEEDED": "succeeded", "STOPPED": "was stopped", "FAILED": "failed"}.get(found.status.value)
    click.echo(f"Job '{id}' {ending}" if ending else f"Status for job '{id}': {found.status}")
    if found.message and found.status not in ("SUCCEEDED", "STOPPED"):
        click.echo(f"Status message: {found.message}")
    return found.status
