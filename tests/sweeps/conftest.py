from tests.project import jobs_in_this_process  # noqa: F401
