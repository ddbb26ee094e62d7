"""The blocking admin calls."""

from keelmq.client._admin.admin import Admin as AsyncAdmin
from keelmq.client.blocking._runtime.runtime import Runtime
from keelmq.client.blocking._runtime.wrapping import Wrapper, blocking


class Admin(Wrapper):
    """Reached as `mq.admin`. A call retries each of its requests for up to 10 s."""

    create_topic = blocking(AsyncAdmin.create_topic)
    update_topic = blocking(AsyncAdmin.update_topic)
    preview_retention = blocking(AsyncAdmin.preview_retention)
    delete_topic = blocking(AsyncAdmin.delete_topic)
    list_topics = blocking(AsyncAdmin.list_topics)
    describe_topic = blocking(AsyncAdmin.describe_topic)
    list_groups = blocking(AsyncAdmin.list_groups)
    describe_group = blocking(AsyncAdmin.describe_group)
    reset_group = blocking(AsyncAdmin.reset_group)
    skip_messages = blocking(AsyncAdmin.skip_messages)
    delete_group = blocking(AsyncAdmin.delete_group)
    find_messages = blocking(AsyncAdmin.find_messages)
    get_message = blocking(AsyncAdmin.get_message)
    browse_messages = blocking(AsyncAdmin.browse_messages)
    list_dead_letters = blocking(AsyncAdmin.list_dead_letters)
    resend_dead_letters = blocking(AsyncAdmin.resend_dead_letters)
    dismiss_dead_letters = blocking(AsyncAdmin.dismiss_dead_letters)
    list_retries = blocking(AsyncAdmin.list_retries)
    retry_now = blocking(AsyncAdmin.retry_now)
    list_delayed = blocking(AsyncAdmin.list_delayed)
    cancel_delayed = blocking(AsyncAdmin.cancel_delayed)
    list_transactions = blocking(AsyncAdmin.list_transactions)
    brokers = blocking(AsyncAdmin.brokers)
    cluster_status = blocking(AsyncAdmin.cluster_status)
    transfer_leader = blocking(AsyncAdmin.transfer_leader)
    add_replica = blocking(AsyncAdmin.add_replica)
    remove_replica = blocking(AsyncAdmin.remove_replica)
    promote = blocking(AsyncAdmin.promote)
    drain = blocking(AsyncAdmin.drain)
    forget_broker_group = blocking(AsyncAdmin.forget_broker_group)
    trim = blocking(AsyncAdmin.trim)

    async def _target(self, runtime: Runtime) -> AsyncAdmin:
        return (await runtime.client()).admin
