"""Asks Azure about one region: its sizes, its quotas, its prices, and the VMs that a stack holds there."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from azure.core import PipelineClient
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.pipeline import policies
from azure.core.rest import HttpRequest
from azure.mgmt.compute import ComputeManagementClient

from clusterproof.errors import CouldNotCheck
from clusterproof.plan.credentials import SignIn
from clusterproof.plan.quota import Held, Quota, Sku
from clusterproof.stacks.config.fleet import STACK_TAG

_TIMEOUTS: dict[str, Any] = {"connection_timeout": 10, "read_timeout": 60}

# azure-identity logs each failure that it also raises.
logging.getLogger("azure").addHandler(logging.NullHandler())


class Region:
    def __init__(self, sign_in: SignIn, name: str) -> None:
        self.name = name
        # The SDK's own list of policies would register a missing resource provider, and a plan changes nothing.
        reading = [
            policies.ContentDecodePolicy(),
            policies.RetryPolicy(),
            policies.BearerTokenCredentialPolicy(sign_in.credential, "https://management.azure.com/.default"),
        ]
        address = os.environ.get("CLUSTERPROOF_ARM_URL")
        self._compute = ComputeManagementClient(
            sign_in.credential, sign_in.subscription, address, policies=reading, **_TIMEOUTS
        )

    def skus(self) -> dict[str, Sku]:
        """The VM sizes, by their names in lower case."""
        with _asking("the region's sizes"):
            listed = list(self._compute.resource_skus.list(filter=f"location eq '{self.name}'"))
        vms = [self._sku(sku) for sku in listed if sku.resource_type == "virtualMachines"]
        return {sku.name.lower(): sku for sku in vms}

    def _sku(self, sku: Any) -> Sku:
        can = {capability.name: capability.value for capability in sku.capabilities or ()}
        zones = {zone for info in sku.location_info or () if self._is_here(info.location) for zone in info.zones or ()}
        barred = ""
        for restriction in sku.restrictions or ():
            info = restriction.restriction_info
            locations = (info and info.locations) or restriction.get("values") or [self.name]
            if not any(map(self._is_here, locations)):
                continue
            if restriction.type == "Zone":
                zones -= set((info and info.zones) or ())
            else:
                barred = restriction.get("reasonCode") or "restricted"
        return Sku(
            name=sku.name,
            family=sku.family or "",
            vcpus=int(can.get("vCPUs", 0)),
            spot=can.get("LowPriorityCapable", "True").lower() == "true",
            zones=frozenset(zones),
            barred=barred,
        )

    def quotas(self) -> list[Quota]:
        with _asking("quota"):
            usages = list(self._compute.usage.list(self.name))
        return [Quota(usage.name.value, usage.current_value, usage.limit) for usage in usages if usage.name.value]

    def held(self, stack: str) -> list[Held]:
        """AKS passes a pool's tags on to its scale set, and Databricks a workspace's to its VMs."""

        def ours(resource: Any) -> bool:
            return self._is_here(resource.location) and (resource.tags or {}).get(STACK_TAG) == stack

        held = []
        with _asking("the stack's VMs"):
            for group in filter(ours, self._compute.virtual_machine_scale_sets.list_all()):
                profile = group.properties and group.properties.virtual_machine_profile
                if group.sku and group.sku.name:
                    held.append(Held(group.sku.name, group.sku.capacity or 0, _is_spot(profile)))
            for vm in filter(ours, self._compute.virtual_machines.list_all()):
                settings = vm.properties
                if settings and settings.hardware_profile and not settings.virtual_machine_scale_set:
                    held.append(Held(settings["hardwareProfile"]["vmSize"], 1, _is_spot(settings)))
        return held

    def prices(self, sizes: Collection[str]) -> dict[str, float]:
        """US dollars an hour for Linux on demand. Azure has no SDK for this list, which needs no sign-in."""
        names = " or ".join(f"armSkuName eq '{size}'" for size in sorted(sizes))
        wanted = f"serviceName eq 'Virtual Machines' and priceType eq 'Consumption' and armRegionName eq '{self.name}'"
        address = os.environ.get("CLUSTERPROOF_PRICES_URL", "https://prices.azure.com/api/retail/prices")
        query = {"api-version": "2023-01-01-preview", "$filter": f"{wanted} and ({names})"}
        request = HttpRequest("GET", address, params=query)
        found: dict[str, float] = {}
        with _asking("prices"), PipelineClient(address, policies=[policies.RetryPolicy()], **_TIMEOUTS) as client:
            while True:
                response = client.send_request(request)
                response.raise_for_status()
                page = response.json()
                for item in filter(_is_linux_on_demand, page["Items"]):
                    found[item["armSkuName"]] = max(item["retailPrice"], found.get(item["armSkuName"], 0))
                if not page.get("NextPageLink"):
                    return found
                request = HttpRequest("GET", page["NextPageLink"])

    def close(self) -> None:
        self._compute.close()

    def _is_here(self, location: str | None) -> bool:
        return (location or "").lower() == self.name


def _is_spot(settings: Any) -> bool:
    return bool(settings and settings.priority in ("Spot", "Low"))


def _is_linux_on_demand(item: dict[str, Any]) -> bool:
    other = item["productName"].endswith((" Windows", "Cloud Services")) or item["skuName"].endswith(" Spot")
    hourly = item["unitOfMeasure"] == "1 Hour" and item["retailPrice"] > 0
    return hourly and not other and not item["meterName"].endswith(" Low Priority")


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except ClientAuthenticationError as error:
        raise CouldNotCheck(f"Azure refused the sign-in: {_reason(error)}", "Run `az login` again.") from None
    except HttpResponseError as error:
        hints = {
            403: "You need the Reader role on the subscription.",
            409: "Run: az provider register --namespace Microsoft.Compute",
            429: "Azure is limiting requests; try again in a few minutes.",
        }
        problem = f"asked for {what}, Azure answered {error.status_code}: {_reason(error)}"
        raise CouldNotCheck(problem, hints.get(error.status_code or 0, "")) from None
    except AzureError as error:
        raise CouldNotCheck(f"asked for {what}, Azure did not answer: {_reason(error)}") from None


def _reason(error: AzureError) -> str:
    return str(error.message).strip().partition("\n")[0][:300]
