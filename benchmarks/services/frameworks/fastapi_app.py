"""A FastAPI service with tokens that expire and jobs that are polled.

`fastapi_app.py PORT` serves it; `fastapi_app.py PORT FILE...` queries it with httpx.
"""

import loopback  # noqa: F401 - it must be imported before any library

# isort: split
import io
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import httpx
import uvicorn
from classifier import append_to_log, classify_image
from fastapi import BackgroundTasks, Depends, FastAPI, Form, HTTPException, Request, UploadFile
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from PIL import Image

# Tokens expire earlier than `expires_in` states, as revoked tokens do, so that the audit also receives HTTP 401.
STATED_TOKEN_LIFETIME, ACTUAL_TOKEN_LIFETIME = 4, 2  # seconds
app = FastAPI()
token_deadlines: dict[str, float] = {}
jobs: dict[str, dict] = {}


@app.middleware("http")
async def count_images(request: Request, call_next):
    if request.method == "POST" and request.url.path == "/jobs":
        append_to_log("images")
    return await call_next(request)


@app.post("/token")
def create_token(client_id: Annotated[str, Form()], client_secret: Annotated[str, Form()]):
    if (client_id, client_secret) != ("audit", os.environ["CLIENT_SECRET"]):
        raise HTTPException(401, "invalid_client")
    token = secrets.token_urlsafe()
    token_deadlines[token] = time.monotonic() + ACTUAL_TOKEN_LIFETIME
    append_to_log("tokens", token)
    return {"access_token": token, "token_type": "bearer", "expires_in": STATED_TOKEN_LIFETIME}


def check_token(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
    if token_deadlines.get(bearer.credentials, 0) < time.monotonic():
        append_to_log("rejections")
        raise HTTPException(401, f"{bearer.credentials} has expired")


@app.post("/jobs", status_code=202, dependencies=[Depends(check_token)])
async def submit_job(file: UploadFile, tasks: BackgroundTasks):
    job_id = secrets.token_hex()
    jobs[job_id] = {"status": "running", "scores": None}
    tasks.add_task(run_job, job_id, await file.read())
    return {"job_id": job_id}


def run_job(job_id: str, file: bytes) -> None:
    jobs[job_id] = {"status": "done", "scores": classify_image(Image.open(io.BytesIO(file)))}


@app.get("/jobs/{job_id}", dependencies=[Depends(check_token)])
def poll_job(job_id: str):
    return jobs[job_id]


def query_app(port: int, files: list[str]) -> None:
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)

    def send_request(method: str, path: str, **arguments) -> dict:
        credentials = {"client_id": "audit", "client_secret": os.environ["CLIENT_SECRET"]}
        token = client.post("/token", data=credentials).json()["access_token"]
        response = client.request(method, path, headers={"Authorization": f"Bearer {token}"}, **arguments)
        return response.raise_for_status().json()

    for file in files:
        job_id = send_request("POST", "/jobs", files={"file": Path(file).read_bytes()})["job_id"]
        scores = None
        while scores is None:
            scores = send_request("GET", f"/jobs/{job_id}")["scores"]
        print(max(scores, key=scores.get))


if __name__ == "__main__":
    if sys.argv[2:]:
        query_app(int(sys.argv[1]), sys.argv[2:])
    else:
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
