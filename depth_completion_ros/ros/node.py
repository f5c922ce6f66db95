"""The lifecycle node: subscriptions -> pipeline -> inference worker -> publishers.

Importing this module loads all that a frame needs, since concurrent imports can deadlock on Python 3.14.
"""

from itertools import count
from typing import Any

from rcl_interfaces.msg import SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.parameter import Parameter

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.errors import InputError
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.ros.inputs import InputSubscriptions, resolve_camera_info_topics
from depth_completion_ros.ros.parameters import (
    COMPLETER_ATTRIBUTES,
    FIXED_WHILE_CONFIGURED,
    declare_parameters,
)
from depth_completion_ros.ros.reporter import NODE_NAME, DiagnosticsReporter
from depth_completion_ros.ros.subscriptions import find_qos_mismatches
from depth_completion_ros.ros.worker import InferenceWorker
from depth_completion_ros.utils.faults import Fault
from depth_completion_ros.utils.text import escape_control_characters

_MONITOR_PERIOD_S = 0.2
_POLL_PERIOD_S = 0.02
_QOS_CHECK_INTERVAL = 10  # monitor periods between checks of a camera's subscribers: DDS queries are slow


class DepthCompletionNode(LifecycleNode):
    """Configuring loads the model; activating subscribes. Spin it with a single-threaded executor.

    `options` are rclpy's node options. Raises InputError for an invalid parameter.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(NODE_NAME, **options)
        self._worker: InferenceWorker | None = None
        self._inputs: InputSubscriptions | None = None
        self._configure_fault: Fault | None = None
        self._is_retry_pending = False
        self._monitor_ticks = count()
        try:
            self._values = declare_parameters(self)
            self._pipeline = self._create_pipeline()
        except InputError:
            self.destroy_node()
            raise
        self._reporter = DiagnosticsReporter(self, self._collect_metrics)
        self.add_on_set_parameters_callback(self._on_set_parameters)
        # With a steady clock, the node keeps reporting while a bag is paused or loops.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(_MONITOR_PERIOD_S, self._run_periodic_checks, clock=steady_clock)
        self._poll_timer = self.create_timer(_POLL_PERIOD_S, self._submit_ready_frames, clock=steady_clock)

    def start(self) -> None:
        """With `autostart`, configure and activate. Raises InputError if the model cannot be loaded.

        If only the GPU is missing, the node keeps running, so that /diagnostics reports it.
        """
        if not self._values.autostart:
            self.get_logger().info("autostart is off: waiting to be configured and activated")
            return
        self._configure_and_activate()
        if self._configure_fault and self._configure_fault.code != "no_gpu":
            raise InputError(str(self._configure_fault))

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        options = self._values.model_dump(include={*FIXED_WHILE_CONFIGURED, *COMPLETER_ATTRIBUTES})
        try:
            completer = DepthCompleter(**options)
            self._pipeline = self._create_pipeline()
        except Exception as error:  # rclpy would discard it without logging
            reason = error if isinstance(error, InputError) else InputError(" ".join(str(error).split()))
            self._configure_fault = Fault.from_error(reason, "cannot_configure")
            for recorder in self._pipeline.recorders:
                recorder.update_check_status("configuring", self._configure_fault)
            return TransitionCallbackReturn.FAILURE
        self._configure_fault = None
        if completer.licence:
            self.get_logger().info(f"license of model {self._values.model}: {completer.licence}")
        recorders = {name: camera.recorder for name, camera in self._pipeline.camera_pipelines.items()}
        self._worker = InferenceWorker(self, completer, recorders, self._values)
        return TransitionCallbackReturn.SUCCESS

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        self._subscribe_to_inputs()
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        if self._inputs and self._worker:
            self._inputs.close()
            self._inputs = None
            self._pipeline.reset()
            self._worker.cancel_frames()
            for recorder in self._pipeline.recorders:
                recorder.clear_faults()
        return TransitionCallbackReturn.SUCCESS

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.on_deactivate(state)
        if self._worker:
            self._worker.close()
            self._worker = None
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_error = on_cleanup

    def destroy_node(self) -> None:
        """Trigger the shutdown transition, and release every reference to the DDS participant."""
        if self._state_label in ("unconfigured", "inactive", "active"):
            self.trigger_shutdown()
        super().destroy_node()
        self._state_machine.destroy_when_not_in_use()  # rclpy omits this, which leaks shared memory

    @property
    def _state_label(self) -> str:
        return self._state_machine.current_state[1]

    def _create_pipeline(self) -> Pipeline:
        resolve_camera_info_topics(self, self._values)  # raises now what activation would raise
        return Pipeline(
            self._values.settings,
            self._values.overrides,
            image_topics=tuple(map(self.resolve_topic_name, self._values.image_topics)),
            camera_names=tuple(self._values.camera_settings),
            cloud_topics=tuple(map(self.resolve_topic_name, self._values.points_topics)),
            live=True,
        )

    def _configure_and_activate(self) -> None:
        if self.trigger_configure() == TransitionCallbackReturn.SUCCESS:
            self.trigger_activate()

    def _subscribe_to_inputs(self) -> None:
        if self._inputs:
            self._inputs.close()
        self._pipeline.reset(external_matching=self._values.sync != "nearest")
        self._inputs = InputSubscriptions(self, self._pipeline, self._values, self._submit_ready_frames)
        self.get_logger().info(f"active, subscribed to {self._inputs.description}")

    def _submit_ready_frames(self) -> None:
        """Runs after each message, and from the poll timer while the pipeline waits for a timeout."""
        if self._inputs:
            self._inputs.take_imu_messages()
        for frame in self._pipeline.pop_ready_frames():
            assert self._worker is not None
            self._worker.submit_frame(frame)
        if not self._pipeline.is_waiting:
            self._poll_timer.cancel()
        elif self._poll_timer.is_canceled():
            self._poll_timer.reset()

    def _run_periodic_checks(self) -> None:
        """Run the checks that no message triggers, and report the status."""
        if self._is_retry_pending and self._state_label == "unconfigured":
            self._configure_and_activate()
        self._is_retry_pending = False
        worker = self._worker
        device = worker.completer.description if worker else self._values.device
        for recorder in self._pipeline.recorders if worker else ():
            recorder.record_note("device", f"model {self._values.model} on {device}")
        if worker and self._inputs:
            self._inputs.refresh()
            worker.check_inference_time()
            first_index = next(self._monitor_ticks) % _QOS_CHECK_INTERVAL
            for camera in list(worker.publishers)[first_index::_QOS_CHECK_INTERVAL]:
                recorder = self._pipeline.camera_pipelines[camera].recorder
                for topic in worker.publishers[camera].topics:
                    fault = next(iter(find_qos_mismatches(self, topic)), None)
                    recorder.update_check_status("subscribers", fault, topic)
        self._reporter.report_status(self._state_label, self._pipeline, device)

    def _collect_metrics(self, camera: str) -> dict[str, str]:
        return {
            **(self._worker.statistics[camera].compute_metrics() if self._worker else {}),
            **(self._inputs.get_active_topics(camera) if self._inputs else {}),
            "alignment": " ".join(self._pipeline.camera_pipelines[camera].alignment.states.values()),
        }

    def _on_set_parameters(self, changes: list[Parameter]) -> SetParametersResult:
        try:
            values = self._values.apply_changes(changes)
            changed = {name for name, value in values if value != getattr(self._values, name)}
            model_changes = changed.intersection(FIXED_WHILE_CONFIGURED)
            if self._worker and model_changes:
                cause = f"{min(model_changes)} cannot change while a model is loaded"
                raise InputError(cause, "deactivate and clean up first.")
            if values.camera_settings != self._values.camera_settings:
                resolve_camera_info_topics(self, values)
                self._pipeline.configure(values.settings, values.overrides)
        except Exception as error:  # no parameter value may terminate the running node
            reason = escape_control_characters(str(error) if isinstance(error, InputError) else repr(error))
            self.get_logger().warning(f"parameter rejected: {reason}")
            return SetParametersResult(successful=False, reason=reason)
        self._values = values
        if self._worker:
            self._worker.settings = values
            for name in changed.intersection(COMPLETER_ATTRIBUTES):
                setattr(self._worker.completer, name, getattr(values, name))
        is_slop_changed = values.sync != "nearest" and changed & {"max_time_difference", "overrides"}
        if self._inputs and (is_slop_changed or changed & {"sync", "qos"}):
            self._subscribe_to_inputs()
        if self._configure_fault and values.autostart and model_changes:
            self._is_retry_pending = True
        return SetParametersResult(successful=True)
