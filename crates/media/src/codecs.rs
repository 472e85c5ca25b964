//! The names of codecs, as ffprobe gives them.

use symphonia::core::codecs::audio::{AudioCodecId, well_known as audio};
use symphonia::core::codecs::video::{VideoCodecId, well_known as video};

pub(crate) fn of_video(codec: VideoCodecId) -> Option<&'static str> {
    Some(match codec {
        video::CODEC_ID_H264 => "h264",
        video::CODEC_ID_HEVC => "hevc",
        video::CODEC_ID_VVC => "vvc",
        video::CODEC_ID_AV1 => "av1",
        video::CODEC_ID_VP8 => "vp8",
        video::CODEC_ID_VP9 => "vp9",
        video::CODEC_ID_MPEG1 => "mpeg1video",
        video::CODEC_ID_MPEG2 => "mpeg2video",
        video::CODEC_ID_MPEG4 => "mpeg4",
        video::CODEC_ID_H263 => "h263",
        video::CODEC_ID_MJPEG => "mjpeg",
        video::CODEC_ID_THEORA => "theora",
        _ => return None,
    })
}

/// By the name that MP4 and QuickTime give it.
pub(crate) fn of_sample_entry(kind: &[u8; 4]) -> Option<&'static str> {
    Some(match kind {
        b"avc1" | b"avc3" => "h264",
        b"hvc1" | b"hev1" | b"dvh1" | b"dvhe" => "hevc",
        b"vvc1" | b"vvi1" => "vvc",
        b"av01" => "av1",
        b"vp08" => "vp8",
        b"vp09" => "vp9",
        b"mp4v" => "mpeg4",
        b"s263" | b"h263" => "h263",
        b"jpeg" | b"mjpa" => "mjpeg",
        b"png " => "png",
        b"apcn" | b"apch" | b"apcs" | b"apco" | b"ap4h" | b"ap4x" => "prores",
        _ => return None,
    })
}

pub(crate) fn of_audio(codec: AudioCodecId) -> Option<&'static str> {
    Some(match codec {
        audio::CODEC_ID_AAC => "aac",
        audio::CODEC_ID_MP3 => "mp3",
        audio::CODEC_ID_MP2 => "mp2",
        audio::CODEC_ID_OPUS => "opus",
        audio::CODEC_ID_VORBIS => "vorbis",
        audio::CODEC_ID_FLAC => "flac",
        audio::CODEC_ID_ALAC => "alac",
        audio::CODEC_ID_AC3 => "ac3",
        audio::CODEC_ID_EAC3 => "eac3",
        audio::CODEC_ID_PCM_U8 => "pcm_u8",
        audio::CODEC_ID_PCM_S16LE => "pcm_s16le",
        audio::CODEC_ID_PCM_S16BE => "pcm_s16be",
        audio::CODEC_ID_PCM_S24LE => "pcm_s24le",
        audio::CODEC_ID_PCM_S24BE => "pcm_s24be",
        audio::CODEC_ID_PCM_S32LE => "pcm_s32le",
        audio::CODEC_ID_PCM_F32LE => "pcm_f32le",
        audio::CODEC_ID_PCM_F64LE => "pcm_f64le",
        audio::CODEC_ID_PCM_ALAW => "pcm_alaw",
        audio::CODEC_ID_PCM_MULAW => "pcm_mulaw",
        audio::CODEC_ID_ADPCM_MS => "adpcm_ms",
        audio::CODEC_ID_ADPCM_IMA_WAV => "adpcm_ima_wav",
        _ => return None,
    })
}
