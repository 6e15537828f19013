"""Azure's compute and price lists on loopback, one item a page."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlencode, urlsplit

SUBSCRIPTION, TOKEN = "00000000-0000-0000-0000-00000000000a", "stand-in-token"
T4, A100, SYSTEM = "Standard_NC4as_T4_v3", "Standard_NC24ads_A100_v4", "Standard_D4as_v5"


def sku(name, family, vcpus):
    return {
        "resourceType": "virtualMachines",
        "name": name,
        "family": family,
        "locationInfo": [{"location": "EastUS", "zones": ["1", "2", "3"]}],
        "capabilities": [{"name": "vCPUs", "value": str(vcpus)}, {"name": "LowPriorityCapable", "value": "True"}],
        "restrictions": [],
    }


def usage(name, limit):
    return {"name": {"value": name, "localizedValue": f"{name} vCPUs"}, "currentValue": 0, "limit": limit}


def price(size, usd, sku="", product=""):
    return {
        "armSkuName": size,
        "retailPrice": usd,
        "unitOfMeasure": "1 Hour",
        "productName": f"Virtual Machines{product}",
        "skuName": size + sku,
        "meterName": size + sku,
    }


class AzureApi:
    def __init__(self):
        self.t4 = sku(T4, "Standard NCASv3_T4 Family", 4)
        self.t4_quota = usage("standardNCASV3_T4family", 16)
        disk = {"resourceType": "disks", "name": "Premium_LRS"}
        others = {"cores": 200, "lowPriorityCores": 0, "standardDASv5Family": 12, "StandardNCADSA100v4Family": 96}
        self.lists = {
            "skus": [disk, sku(SYSTEM, "standardDASv5Family", 4), sku(A100, "StandardNCADSA100v4Family", 24), self.t4],
            "usages": [*(usage(*one) for one in others.items()), self.t4_quota],
            "virtualMachineScaleSets": [],
            "virtualMachines": [],
            "prices": [
                price(T4, 9, product=" Windows"),
                price(T4, 8, " Spot"),
                price(T4, 7, " Low Priority"),
                price(T4, 0.6),
                price(SYSTEM, 0.2),
            ],
        }
        self.refusals = {}  # by list: the statuses to answer with first
        self.requests = []

    def handler(self):
        api = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                name, query = url.path.rpartition("/")[2], {k: v[0] for k, v in parse_qs(url.query).items()}
                api.requests.append((self.command, name, query, self.headers["Authorization"]))
                if api.refusals.get(name):
                    return self.refuse(api.refusals[name].pop(0))
                if name != "prices" and self.headers["Authorization"] != f"Bearer {TOKEN}":
                    return self.refuse(401)
                page = int(query.get("page", 0))
                body = {"Items" if name == "prices" else "value": api.lists[name][page : page + 1]}
                if page + 1 < len(api.lists[name]):
                    link = f"https://{self.headers['Host']}{url.path}?{urlencode(query | {'page': page + 1})}"
                    body["NextPageLink" if name == "prices" else "nextLink"] = link
                return self.answer(200, body)

            do_POST = do_GET

            def refuse(self, status):
                code = {403: "AuthorizationFailed", 409: "MissingSubscriptionRegistration"}.get(status, "Refused")
                self.answer(status, {"error": {"code": code, "message": "No, for namespace 'Microsoft.Compute'."}})

            def answer(self, status, body):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                if status == 429:
                    self.send_header("retry-after-ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        return Handler
