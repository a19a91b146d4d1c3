"""Stand-ins for the tasks of `track`. Something moves throughout one in ten spans of a window's length."""

import zlib

from benchmarks.simulation.discovering import MadeUpMembers
from benchmarks.simulation.extraction import EXTRACT, pieces_in
from benchmarks.simulation.tables import MadeUpTable, ending_videos
from flobject_scale import pipeline
from flobject_scale.stages.table import Choice, Context
from flobject_scale.tracks.stage import tables_of
from flobject_scale.tracks.track_table import Tracks
from flobject_scale.tracks.tracklet import WINDOW_SECONDS
from flobject_scale.tracks.tracklet_table import Tracklets, cost_of_a_second, videos_in
from flobject_scale.tracks.windows import windows_of

_ONE_IN = 10
_REAL_CLIPS = 2


def track_a_few(source, work):
    """Track the clips of the largest shard that have the longest windows. All would take as long as they last."""
    shard = max(work.catalogue.shards.rows(), key=lambda shard: shard.frames)
    videos = videos_in(Context(work.catalogue, work.settings), shard, None)
    clips = {video.source_id: video.source for video in videos if video.duration < WINDOW_SECONDS + 1}
    windows = windows_of(work.catalogue, clips)
    longest_first = sorted(windows, key=lambda key: (windows[key][0].start - windows[key][0].end, clips[key]))
    pipeline.track(work, [clips[source_id] for source_id in longest_first[:_REAL_CLIPS]], dry_run=False)


def _moves(source_id, piece, window):
    return zlib.crc32(f"{source_id} {piece} {window}".encode()) % _ONE_IN == 0


class MadeUpTracklets(MadeUpTable):
    stage = Tracklets.stage
    command = "track"
    trial_groups = 1

    @staticmethod
    def of(work):
        return tables_of(work)[0]

    def choose(self, context, request):
        frames_a_window = WINDOW_SECONDS * self.world.calibration.ratio(EXTRACT, "frames", "video_seconds")
        rows = []
        first_row = 0
        for source_id, number, _, frames in pieces_in(self.world, request.shard):
            windows = range(max(round(frames / frames_a_window), 1))
            rows += (first_row + window for window in windows if _moves(source_id, number, window))
            first_row += frames
        seconds = len(rows) * WINDOW_SECONDS * cost_of_a_second(None, None, context.settings)
        return Choice([[row] for row in rows], core_seconds=seconds)


class MadeUpTracks(MadeUpMembers, MadeUpTable):
    stage = Tracks.stage
    command = "track"
    work = "rows"

    @staticmethod
    def of(work):
        return tables_of(work)[1]

    def choose(self, context, request):
        self.note_a_source(request.shard)
        videos = list(self._videos(request.shard))
        seconds = self.real.seconds_a_frame * sum(frames for _, frames, _ in videos)
        return Choice([list(rows) for rows, _, _ in videos], core_seconds=seconds)

    def row_count(self, shard, rows):
        chosen = set(rows)
        moving = sum(moving for video_rows, _, moving in self._videos(shard) if video_rows[0] in chosen)
        return round(moving * self.ratio("rows", "frames"))

    def _videos(self, shard):
        """Yield the rows, the frames and the moving frames of each video that ends in a shard and has a window."""
        for source_id, rows, frames in ending_videos(self.world, shard):
            if frames > len(rows):  # a film
                yield rows, frames, frames / _ONE_IN
            elif _moves(source_id, 0, 0):
                yield rows, frames, frames
