"""The route that MLflow calls when a version is registered."""

from collections.abc import Callable

from fastapi import APIRouter, HTTPException, Request, Response
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

# MLflow signs as Standard Webhooks do, under names of its own.
_HEADERS = {
    "webhook-id": "x-mlflow-delivery-id",
    "webhook-timestamp": "x-mlflow-timestamp",
    "webhook-signature": "x-mlflow-signature",
}


def webhook_routes(secret: str, wake: Callable[[], None]) -> APIRouter:
    router, verifier = APIRouter(tags=["registry"]), Webhook(secret.encode())

    @router.post("/hooks/mlflow", status_code=204)
    async def mlflow_webhook(request: Request) -> Response:
        """Look at the watched registry now. It takes MLflow's signature in place of an API key."""
        headers = {ours: request.headers.get(theirs, "") for ours, theirs in _HEADERS.items()}
        try:
            verifier.verify(await request.body(), headers, json_parse=False)
        except WebhookVerificationError as error:
            detail = (
                "The signature is missing, wrong or over five minutes old. Give MLflow's webhook "
                "the secret in CERTMARK_MLFLOW_WEBHOOK_SECRET, and check both clocks."
            )
            raise HTTPException(401, detail) from error
        wake()
        return Response(status_code=204)

    return router
