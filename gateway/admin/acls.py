"""Rights belong to tokens, so ACL calls get the answer of a Kafka that has no authorizer."""

from kafka.errors import SecurityDisabledError
from kafka.protocol.admin import (
    CreateAclsRequest,
    CreateAclsResponse,
    DeleteAclsRequest,
    DeleteAclsResponse,
    DescribeAclsRequest,
    DescribeAclsResponse,
)

from keelmq.gateway.kafka.apis import Handlers, Request, Response

_REFUSAL = {
    "error_code": SecurityDisabledError.errno,
    "error_message": "KeelMQ has no ACLs: give rights with `keelmq token create`",
}


async def _describe(request: Request) -> Response:
    return DescribeAclsResponse(resources=[], **_REFUSAL)


async def _create(request: Request) -> Response:
    result = CreateAclsResponse.AclCreationResult(**_REFUSAL)
    return CreateAclsResponse(results=[result] * len(request.creations))


async def _delete(request: Request) -> Response:
    result = DeleteAclsResponse.DeleteAclsFilterResult(matching_acls=[], **_REFUSAL)
    return DeleteAclsResponse(filter_results=[result] * len(request.filters))


ACL_HANDLERS: Handlers = {
    DescribeAclsRequest: _describe,
    CreateAclsRequest: _create,
    DeleteAclsRequest: _delete,
}
