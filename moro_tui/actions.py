"""Every action, once: the keys, the footer, the help and the command palette are all made from this."""

from textual.binding import Binding


def _key(name: str, keys: str, action: str, meaning: str, footer: str = "") -> Binding:
    # A key that opens a field acts before the next one is read, or text typed ahead would steer the run.
    return Binding(keys, action, footer, bool(footer), priority=action.startswith("find"), tooltip=meaning, id=name)


STEERING = [
    _key("pause", "p", "pause", "Pause after this step, or go on", "pause"),
    _key("roll_back", "r", "roll_back", "Roll back to the last certified checkpoint", "roll back"),
    _key("checkpoint", "c", "checkpoint", "Save a checkpoint", "checkpoint"),
    _key("thresholds", "t", "thresholds", "Edit the healing thresholds", "thresholds"),
    _key("margin_up", "plus,equals_sign", "margin(1)", "Raise the safety margin by 128 MB", "margin"),
    _key("margin_down", "minus", "margin(-1)", "Lower the safety margin by 128 MB"),
    _key("drain", "d", "drain", "Drain a worker: choose it with the arrow keys, then d again", "drain"),
    _key("stop", "S", "stop", "Stop with a checkpoint"),
    _key("resume", "R", "resume", "Resume a dead, hung or stopped run", "resume"),
]
REPLAY = [
    _key("play", "space", "play", "Pause or play", "play/pause"),
    _key("next_heal", "full_stop", "jump(1)", "Jump to the next heal", "next heal"),
    _key("previous_heal", "comma", "jump(-1)", "Jump to the previous heal", "previous"),
    _key("faster", "greater_than_sign", "speed(2)", "Play faster", "faster"),
    _key("slower", "less_than_sign", "speed(0.5)", "Play slower"),
]
CHART = [
    _key("metric", "m", "chart('next_metric')", "Chart the loss, learning rate, gradient norm, speed or memory"),
    _key("log_scale", "l", "chart('toggle_log')", "Log scale"),
    _key("threshold", "h", "chart('toggle_threshold')", "Fit the spike threshold into the chart"),
    _key("zoom_in", "z", "chart('zoom_in')", "Zoom in"),
    _key("zoom_out", "x", "chart('zoom_out')", "Zoom out"),
    _key("pan_left", "left_square_bracket", "chart('pan_left')", "Pan left"),
    _key("pan_right", "right_square_bracket", "chart('pan_right')", "Pan right"),
    _key("cursor_left", "left", "chart('cursor_left')", "Move the cursor left, and read its values"),
    _key("cursor_right", "right", "chart('cursor_right')", "Move the cursor right"),
    _key("chart_reset", "0", "chart('reset')", "Show the whole run again"),
]
LOG = [
    _key("explain", "enter", "explain", "Explain the chosen entry, or the latest fault"),
    _key("filter", "slash", "find(True)", "Show only entries with some text", "filter"),
    _key("search", "ctrl+f", "find(False)", "Search the log"),
    _key("next_match", "n", "next_match", "Go to the match before this one"),
    _key("faults_only", "w", "faults_only", "Hide or show routine entries"),
]
SCREENS = [
    _key("checkpoints", "1", "open('checkpoints')", "Checkpoints", "checkpoints"),
    _key("ledger", "2", "open('ledger')", "The ledger of clamped and skipped samples"),
    _key("health", "3", "open('health')", "Hardware health"),
    _key("config", "4", "open('config')", "The resolved config"),
    _key("summary", "5", "summary", "The summary, and how to use the model"),
    _key("maximise", "f", "toggle_maximise", "Maximise the focused pane; Tab moves the focus"),
    _key("theme", "T", "app.next_theme", "Next theme"),
    _key("palette", "colon", "app.command_palette", "The command palette"),
    _key("back", "escape", "back", "Leave a filter, a maximised pane, or this run"),
    _key("help", "question_mark", "help", "This help", "help"),
    _key("quit", "q", "leave", "Quit", "quit"),
]
GROUPS = {"Steering": STEERING, "Replay": REPLAY, "Chart": CHART, "Heal log": LOG, "Screens": SCREENS}
ALL = [binding for group in GROUPS.values() for binding in group]
NAMES = [str(binding.id) for binding in ALL]
# For the screens other than the monitor. With the same id, a key follows the user's map.
QUIT = Binding("q", "app.quit", "quit", id="quit")
BACK = Binding("escape", "app.pop_screen", "back", id="back")
