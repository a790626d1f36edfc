"""What the UI's buttons ask of Dagster, and what its pages show, for the experiment `study`."""

import time
from urllib.parse import urlsplit

from benchmarks.ui import query_dagster
from tests.helpers import eventually

RUN = """query($id: ID!) { runOrError(runId: $id) { ... on Run { status stepStats { stepKey status }
    eventConnection { events { ... on MessageEvent { message } ... on ExecutionStepFailureEvent { error { message } }
    ... on MaterializationEvent { assetKey { path } partition
    metadataEntries { label ... on TextMetadataEntry { text } } } } } } } }"""
LAUNCH = """mutation($params: ExecutionParams!) { launchRun(executionParams: $params) {
    ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""
AGAIN = """mutation($id: String!) {
    launchRunReexecution(reexecutionParams: {parentRunId: $id, strategy: FROM_FAILURE}) {
    ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""
TERMINATE = "mutation($id: String!) { terminateRun(runId: $id) { __typename } }"
ASSETS = """{ assetNodes { assetKey { path } staleStatus staleCauses { reason } partitionKeys
    partitionStats { numFailed numMaterializing numMaterialized } } }"""
CHECKS = """{ assetNodes { assetChecksOrError {
    ... on AssetChecks { checks { executionForLatestMaterialization { status } } } } } }"""
WIPE = """mutation($key: AssetKeyInput!) { wipeAssets(assetPartitionRanges: [{assetKey: $key}]) { __typename } }"""
PARTITIONS = """query($key: AssetKeyInput!) { assetNodeOrError(assetKey: $key) {
    ... on AssetNode { staleStatusByPartition } } }"""


class Run:
    def __init__(self, link, run_id):
        self._link, self.id = link, run_id

    @classmethod
    def of_job(cls, link, **config):
        selector = {"repositoryLocationName": "pipeline.definitions", "repositoryName": "__repository__"}
        settings = {"resources": {"experiment": {"config": config}}}
        return cls._launched(
            link, LAUNCH, params={"selector": selector | {"jobName": "run_study"}, "runConfigData": settings}
        )

    @classmethod
    def _launched(cls, link, query, **variables):
        launched = query_dagster(link, query, **variables)
        assert "run" in launched, launched
        return cls(link, launched["run"]["id"])

    def again_from_failure(self):
        return self._launched(self._link, AGAIN, id=self.id)

    def terminate(self):
        return query_dagster(self._link, TERMINATE, id=self.id)["__typename"]

    def now(self):
        time.sleep(0.3)
        return query_dagster(self._link, RUN, id=self.id)

    def ending(self):
        def final_status():
            status = self.now()["status"]
            return status if status in ("SUCCESS", "FAILURE", "CANCELED") else None

        return eventually(final_status)

    def steps(self, status):
        return {step["stepKey"] for step in self.now()["stepStats"] if step["status"] == status}

    def text(self):
        return str(self.now()["eventConnection"]["events"])

    def materialised(self, *states):
        events = [event for event in self.now()["eventConnection"]["events"] if "assetKey" in event]
        return [
            name_of(event["assetKey"], event["partition"])
            for event in events
            if any({"label": "state", "text": state} in event["metadataEntries"] for state in states)
        ]


def name_of(key, partition):
    return key["path"][1] + (f"[{partition}]" if partition else "")


def assets(link):
    return {node["assetKey"]["path"][1]: node for node in query_dagster(link, ASSETS)}


def states_of_checks(link):
    checks = [check for node in query_dagster(link, CHECKS) for check in node["assetChecksOrError"]["checks"]]
    return {(check["executionForLatestMaterialization"] or {}).get("status") for check in checks}


def wipe(link, asset):
    assert query_dagster(link, WIPE, key={"path": ["study", asset]})["__typename"] == "AssetWipeSuccess"


def assets_with_icon(page, icon):
    """The assets that have this icon beside the graph, under Lineage."""
    titles = page.locator(f"button:has([aria-label={icon}]) [title]")
    return set(titles.evaluate_all("titles => titles.map(element => element.title)"))


def red_assets(page):
    return assets_with_icon(page, "check_failed")


def green_assets(page):
    return assets_with_icon(page, "run_success")


def run_shown_after(page, button):
    """Press a button that launches a run, and return the id of the run whose page then opens."""
    address_before = page.url
    button.click()
    page.wait_for_url(lambda address: address != address_before and "/runs/" in address)
    return urlsplit(page.url).path.rpartition("/")[2]


def unsynced_partitions(link):
    names = set()
    for node in assets(link).values():
        keys = node["partitionKeys"]
        states = (
            query_dagster(link, PARTITIONS, key=node["assetKey"])["staleStatusByPartition"]
            if keys
            else [node["staleStatus"]]
        )
        names |= {
            name_of(node["assetKey"], key)
            for key, state in zip(keys or [None], states, strict=True)
            if state == "STALE"
        }
    return names
