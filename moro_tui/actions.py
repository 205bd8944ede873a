"""Every action, once: the keys, the key bar, the help and the command palette are all made from this."""

from dataclasses import replace

from textual.binding import Binding


def _key(name: str, keys: str, action: str, meaning: str, label: str = "") -> Binding:
    return Binding(keys, action, label or name.replace("_", " "), tooltip=meaning, id=name)


STEERING = [
    _key("pause", "p", "pause", "Pause after this step, or go on"),
    _key("roll_back", "r", "roll_back", "Roll back to the last certified checkpoint"),
    _key("checkpoint", "c", "checkpoint", "Save a checkpoint"),
    _key("thresholds", "t", "thresholds", "Edit the healing thresholds"),
    _key("margin_up", "plus,equals_sign", "margin(1)", "Raise the safety margin by 128 MB", "margin"),
    _key("margin_down", "minus", "margin(-1)", "Lower the safety margin by 128 MB"),
    _key("drain", "d", "drain", "Drain a worker: choose it with the arrow keys, then d again"),
    _key("stop", "S", "stop", "Stop with a checkpoint, or leave the queue"),
    _key("resume", "R", "resume", "Resume a dead, hung or stopped run"),
]
MODEL = [
    _key("chat", "a", "use('chat')", "Ask the model something, in a chat", "ask"),
    _key("evaluate", "v", "use('evaluate')", "Evaluate the model against its base"),
    _key("export", "X", "use('export')", "Export the model"),
    _key("clone", "C", "use('clone')", "Clone the run with other settings"),
]
REPLAY = [
    _key("play", "space", "play", "Pause or play", "play/pause"),
    _key("next_heal", "full_stop", "jump(1)", "Jump to the next heal"),
    _key("previous_heal", "comma", "jump(-1)", "Jump to the previous heal", "previous"),
    _key("faster", "greater_than_sign", "speed(2)", "Play faster"),
    _key("slower", "less_than_sign", "speed(0.5)", "Play slower"),
]
CHART = [
    _key("cursor_left", "left", "chart('cursor_left')", "Move the cursor left, to pick a step", "pick a step"),
    _key("cursor_right", "right", "chart('cursor_right')", "Move the cursor right"),
    _key(
        "metric", "m", "chart('next_metric')", "Chart the loss, rewards, learning rate, gradient norm, speed or memory"
    ),
    _key("smoothing", "s", "chart('next_smoothing')", "Smooth the curves lightly, strongly or not at all", "smooth"),
    _key("log_scale", "l", "chart('toggle_log')", "Log scale"),
    _key("threshold", "h", "chart('toggle_threshold')", "Fit the spike limit into the chart"),
    _key("zoom_in", "z", "chart('zoom_in')", "Zoom in", "zoom"),
    _key("zoom_out", "x", "chart('zoom_out')", "Zoom out"),
    _key("pan_left", "left_square_bracket", "chart('pan_left')", "Pan left"),
    _key("pan_right", "right_square_bracket", "chart('pan_right')", "Pan right"),
    _key("chart_reset", "0", "chart('reset')", "Show the whole run again"),
    _key("maximise", "f", "toggle_maximise", "Maximise the focused pane; Tab moves the focus"),
]
LOG = [
    _key("explain", "enter", "explain", "Show the picked step's rows, or explain the chosen entry or latest fault"),
    _key("filter", "slash", "find(True)", "Show only entries with some text"),
    _key("search", "ctrl+f", "find(False)", "Search the log"),
    _key("next_match", "n", "next_match", "Go to the match before this one"),
    _key("faults_only", "w", "faults_only", "Hide or show routine entries"),
]
SAMPLES = [
    _key("exclude", "e", "exclude(False)", "Exclude the row from here on"),
    _key("exclude_and_undo", "E", "exclude(True)", "Exclude it, and roll back to before it was trained", "and undo"),
]
TABS = [
    _key("checkpoints", "1", "open('checkpoints')", "Checkpoints"),
    _key("ledger", "2", "open('ledger')", "The ledger of clamped, skipped and excluded samples"),
    _key("health", "3", "open('health')", "Hardware health"),
    _key("config", "4", "open('config')", "The resolved config"),
    _key("summary", "5", "open('summary')", "The summary, and how to use the model"),
    _key("samples", "6", "open('samples')", "The hardest rows"),
    _key("answers", "7", "open('answers')", "The model's answers at each validation"),
    _key("runs", "8", "app.runs", "The list of runs"),
]
GENERAL = [
    _key("theme", "T", "app.next_theme", "Next theme"),
    _key("palette", "colon", "app.command_palette", "The command palette"),
    _key("back", "escape", "back", "Leave a filter, a maximised pane, or this screen"),
    _key("help", "question_mark", "help", "This help"),
    _key("quit", "q", "app.quit", "Quit"),
]
ALL = [*STEERING, *MODEL, *REPLAY, *CHART, *LOG, *SAMPLES, *TABS, *GENERAL]
BY_NAME = {str(binding.id): binding for binding in ALL}
# A user's map of keys may be older than these, so they give way to it.
GIVE_WAY = {"smoothing", "samples", "answers", "runs", *(str(binding.id) for binding in (*MODEL, *SAMPLES))}

# The list of runs has keys of its own, which no map changes.
RUNS = [
    _key("attach", "enter", "attach", "Open the run", "open"),
    _key("new_run", "N", "new_run", "Start a new run", "new"),
    _key("mark", "space", "mark", "Mark the run, to compare it"),
    _key("compare", "o", "compare", "Compare the marked runs, or all"),
    _key("sort", "s", "sort", "Sort by time, validation loss, verdict or name"),
    _key("replay", "y", "replay", "Play the run back"),
]


def reused(name: str, action: str, meaning: str, label: str = "") -> Binding:
    """Return an action's key with the meaning that it has on another screen. It follows the user's map."""
    return replace(BY_NAME[name], action=action, tooltip=meaning, description=label or BY_NAME[name].description)
